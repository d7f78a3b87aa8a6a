"""NeMo 2's automodel recipe in the two layouts that crash NeMo's own FSDP2 strategy.

    python nemo_finetune.py --devices 4 --cp-size 2 --enable-grad-ckpt
    python nemo_finetune.py --devices 4 --tp-size 2 --cp-size 2 --sequence-parallel

Only the call to ``apply`` is ours. Run it again with a larger ``--max-steps``, and it continues where it stopped.
"""

import argparse

import fiddle
import torch
from nemo.collections import llm

from lightning_safety.integrations.nemo import apply


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", default="Qwen/Qwen2.5-0.5B", help="a name on the Hugging Face hub, or a folder")
    add("--data", default="rajpurkar/squad", help="a data set on the hub, or a folder of JSON lines shaped like SQuAD")
    add("--peft", choices=["lora", "none"], default="lora")
    add("--devices", type=int, default=torch.cuda.device_count() or 2, help="by default all GPUs, or two CPU ranks")
    add("--max-steps", type=int, default=100)
    add("--ckpt-folder", default="finetuned", help="where checkpoints and logs go")
    add("--tp-size", type=int, default=1, help="tensor-parallel ranks")
    add("--cp-size", type=int, default=1, help="context-parallel ranks")
    add("--enable-grad-ckpt", action="store_true", help="recompute each block in backward")
    add("--sequence-parallel", action="store_true", help="split the sequence over the tensor-parallel ranks")
    add("--liger", action="store_true", help="use Liger's kernels; needs a GPU and liger-kernel")
    return parser.parse_args()


def main() -> None:
    args, on_gpu = parse_arguments(), torch.cuda.is_available()
    recipe = llm.recipes.hf_auto_model_for_causal_lm.finetune_recipe(
        dir=args.ckpt_folder,
        model_name=args.model,
        peft_scheme=args.peft,
        num_gpus_per_node=args.devices,
        max_steps=args.max_steps,
        use_linear_ce_loss=on_gpu,
    )
    recipe.data.path_or_dataset = args.data
    recipe.model.enable_grad_ckpt = args.enable_grad_ckpt
    recipe.model.use_liger_kernel = args.liger and on_gpu
    recipe.trainer.accelerator = "gpu" if on_gpu else "cpu"
    recipe.trainer.precision = "bf16-mixed" if on_gpu else "32-true"

    apply(
        recipe,
        tensor_parallel_size=args.tp_size,
        context_parallel_size=args.cp_size,
        sequence_parallel=args.sequence_parallel,
    )
    fiddle.build(recipe)()


if __name__ == "__main__":
    main()
