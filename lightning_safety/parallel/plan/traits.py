"""Every name by which we recognise a part of a model, each with a family that needs it.

A new family that trains wrongly, or that ``verify`` refuses, most likely needs one more name here.
"""

import re

MODEL_LIBRARIES = ("transformers", "liger_kernel")  # how module names begin; remote code is in transformers_modules
LAYER_LIBRARIES = {  # all whose layers a model may be made of; any other code is the user's
    *("transformers", "transformers_modules", "liger_kernel", "torch", "torchao", "bitsandbytes"),
    *("peft", "accelerate", "nemo", "nemo_automodel", "lightning", "pytorch_lightning", "lightning_safety"),
}

# Names of classes

ATTENTION = re.compile(r"(Attention|Attn)\d*$")  # attention without transformers' interface: GPT-J, MPT
TOKEN_MIXERS = re.compile(r"(Mixer|Indexer|Compressor)$")  # Mamba and Jamba; DeepSeek-V3.2; DeepSeek-V4
MASKLESS_MIXERS = re.compile(r"(Mixer|Compressor|LightningAttention)$")  # no mask stops them; the last is MiniMax's
MLP = re.compile(r"(MLP|FFN)$")  # Llama; DistilBERT
FINAL_NORMS = ("RMSNorm", "LayerNorm")  # Llama; GPT-2
PREFIX_ENCODER = "PrefixEncoder"  # PEFT's prefix tuning
ACTIVATED_LORA = "ALora"  # how the names begin of PEFT's variants that adapt only the last tokens of a row

# Names of a block's submodules

# The projection that ends a branch: Llama's o_proj and down_proj, GPT-2's c_proj, GPT-NeoX's dense and dense_4h_to_h,
# GPT-J's fc_out, OPT's out_proj and fc2, T5's wo, LFM2's w2 and DistilBERT's out_lin.
CLOSING_PROJECTION = re.compile(r"(o|out|output|c|down|dense|proj|w2|wo|fc2|fc_out|dense_4h_to_h)(_proj|_lin)?")
QUERY_KEY_VALUE = frozenset({"q_proj", "k_proj", "v_proj"})  # Llama
ATTENTION_OUTPUT = frozenset({"o_proj", "out_proj", "dense"})  # Llama; OPT; Phi
ROUTER = re.compile(r"(gate|router)$")  # Mixtral; GPT-OSS
ROUTING_BIAS = re.compile("correction_bias|expert_bias")  # added to the logits before the choice: ERNIE 4.5; LFM2
CROSS_ATTENTION = re.compile("cross_?att|encoder_att")  # BERT; BART
EXPERT_LIST = "experts"  # a ModuleList, in Mixtral before transformers 5
LORA_HALVES = {"lora_a": "a", "lora_b": "b"}  # in lower case: PEFT's lora_A and lora_B, and NeMo's

# Names of attributes

HEAD_SIZE = ("head_dim", "head_size")  # Llama; GPT-NeoX
SINKS = "sinks"  # one number per head: GPT-OSS
ROTARY_TABLE = "inv_freq"  # part of the name of a buffer that a model itself keeps apart from half precision: Llama
LAYER_DROP = "layerdrop"  # OPT, BART
DROPOUT_RATE = "drop"  # part of the name of a float, such as Llama's attention_dropout
RANDOM_RATES = re.compile("drop|jitter|noise")  # the same, and Mixtral's router_jitter_noise

# Names in the code of a forward

ATTENTION_FUNCTION = "attention_interface"  # the variable that holds it: Llama
LINEAR_CODE = {"weight", "bias", "T", "F", "nn", "functional", "linear", "to", "dtype"}  # Falcon's FalconLinear
# NeMo's LoRA does not wrap a linear layer, but gives it the adapter as children and a longer forward.
INLINE_LORA_CODE = {"lora_a", "lora_b", "scale", "dropout", "dropout_position", "getattr", "forward"}
COUNTS_TOKENS = "arange|cumsum|roll|topk|masked_fill"  # in attention: Llama 4's temperature, Doge's dynamic mask
# Attention that reshapes by unsplit sizes: OPT's num_heads, BERT's all_head_size, GPT-2's split_size, T5's inner_dim.
UNSPLIT_SIZES = r"(num|n)_(\w+_)?heads?|embed_dim|hidden_size|all_head_size|split_size|inner_dim"

# Names of arguments

EXPERTS_ARGUMENTS = re.compile(r"\w+ \w*(index|indices|experts) \w*(weights|scores)")  # stacked experts: Mixtral
PER_TOKEN_INPUTS = ("_input", "original_hidden_states")  # endings: Gemma 3n's per_layer_input; Zamba
POSITIONS = re.compile(r"(?!.*bias).*(position|rotary|freqs|scaling)")  # Llama's position_embeddings; no position_bias
RESIDUAL = "residual"  # what a branch is to add to its result: BLOOM
SEQUENCE_BOUNDS = "seq"  # flash attention's cu_seq_lens_q, whose length may happen to be the number of heads
MASKS = ("attention_mask", "causal_mask")  # Llama; Zamba
