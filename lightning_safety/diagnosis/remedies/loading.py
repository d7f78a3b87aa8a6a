"""Remedies for loading and saving: the hub, checkpoints, tokenizers and data."""

_OFFLINE = (
    "Download the model and the data once, from a machine with internet access, into an HF_HOME that the nodes share. "
    "Then run with HF_HUB_OFFLINE=1, or pass a local folder."
)

REMEDIES = {
    "network": {("HTTPSConnectionPool", "urllib3"): f"A download failed, not a link between ranks. {_OFFLINE}"},
    "exception": {
        ("GatedRepoError", "gated repo", "401 Client Error", "403 Client Error"): (
            "Accept the model's licence on its page, and log in with `hf auth login` (formerly `huggingface-cli "
            "login`), or set HF_TOKEN in the job. Check the name's spelling too."
        ),
        ("429 Client Error", "Too Many Requests"): f"The hub limits requests, and every rank makes its own. {_OFFLINE}",
        ("couldn't connect to", "from the Hub at", "LocalEntryNotFoundError", "HTTPSConnectionPool"): _OFFLINE,
        ("Repo id must be in the form", "Repo id must use", "is not a local folder and is not a valid model"): (
            "There is no such folder, so the path was taken for a name on the hub. Give an absolute path that exists "
            "on every node, or the model's exact name."
        ),
        (
            "does not appear to have a file named",
            "no file named pytorch_model.bin",
            "no file named model.safetensors",
        ): (
            "Name the folder that save_pretrained wrote. An adapter's folder loads with PeftModel.from_pretrained, and "
            "a sharded checkpoint must be converted first, as by `lightning-safety export`."
        ),
        ("trust_remote_code=True",): "Read the code that the model brings, and then pass trust_remote_code=True.",
        ("Weights only load failed",): (
            "Since torch 2.6, torch.load refuses objects other than tensors. If you trust the file, pass "
            "weights_only=False (or set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1), or allow the class that is named with "
            "torch.serialization.add_safe_globals."
        ),
        (
            "PytorchStreamReader failed",
            "Error while deserializing header",
            "invalid load key",
            "Unable to load weights from pytorch checkpoint",
        ): (
            "The file is corrupt: it was cut short, or is a Git LFS pointer. Compare its size with the original's, "
            "and download it again (`git lfs pull`), or resume from an earlier checkpoint. Let only one rank write it."
        ),
        ("size mismatch for * torch.Size([0])",): (
            "Under ZeRO-3 or FSDP, a rank holds only a shard, and this one is empty. Gather the weights to save them "
            "(stage3_gather_16bit_weights_on_model_save, zero_to_fp32.py), and load them before sharding."
        ),
        ("size mismatch for",): (
            "Build the model as it was when it was saved. If tokens were added, call "
            "resize_token_embeddings(len(tokenizer)) before loading; for a new head, pass ignore_mismatched_sizes=True."
        ),
        ("Missing key(s) in state_dict", "Unexpected key(s) in state_dict"): (
            "Compare the names. Drop a wrapper's prefix (module., model., _orig_mod.) from the keys, or wrap the model "
            "as it was when it was saved. Pass strict=False only if the keys are meant to be absent, as beside LoRA."
        ),
        ("Missing key in checkpoint state_dict",): (
            "The checkpoint lacks that entry. Freeze and wrap the model as when it was saved. If it is optimizer state "
            "of a weight that never had a gradient, load with DefaultLoadPlanner(allow_partial_load=True)."
        ),
        ("parameter group that doesn't match", "different number of parameter groups"): (
            "Build the optimizer over the same trainable parameters and groups as when it was saved. To change them, "
            "load the weights alone, and start with a new optimizer."
        ),
        ("automatic adjustment of ZeRO",): (
            "Resume on as many GPUs as saved the checkpoint, or convert it with DeepSpeed's ds_to_universal.py."
        ),
        ("Some tensors share memory", "contained shared tensors"): (
            "safetensors cannot store tied weights twice. Save with save_pretrained or safetensors.torch.save_model, "
            "or pass safe_serialization=False (save_safetensors=False in the Trainer of transformers)."
        ),
        ("tmp-checkpoint", "No such file or directory * rng_state", "Directory not empty"): (
            "Several ranks moved or deleted the same checkpoint. Upgrade transformers, and on a shared file system "
            "leave save_on_each_node off, so that only global rank 0 does."
        ),
        ("Cannot copy out of meta tensor",): (
            "Some weights were never loaded. Drop device_map='auto' and low_cpu_mem_usage, which leave on the meta "
            "device what does not fit or is not in the file; or call to_empty(device=...) and then load them."
        ),
        ("does not have a padding token", "no padding token is defined"): (
            "Set tokenizer.pad_token = tokenizer.eos_token, and model.config.pad_token_id = tokenizer.pad_token_id."
        ),
        ("chat_template is not set",): (
            "Base models have no chat template. Set tokenizer.chat_template, or use the instruct model's tokenizer."
        ),
        ("padding_side right",): "Set tokenizer.padding_side = 'left', and use_cache=False while training.",
        (
            "stack expects each tensor to be equal size",
            "Unable to create tensor",
            "expected sequence of length",
            "each element in list of batch should be of equal size",
            "Trying to resize storage that is not resizable",
        ): (
            "The rows of a batch differ in length. Pad them, labels included, with a collate_fn such as "
            "DataCollatorForSeq2Seq, or tokenize with padding and truncation=True. Drop the columns that hold text."
        ),
        ("Invalid key # is out of bounds for size 0", "No columns in the dataset match"): (
            "The Trainer dropped every column that forward() does not name. Pass remove_unused_columns=False."
        ),
        ("num_samples should be a positive integer",): (
            "The data set is empty. Check its path, and whether a filter or the length limit dropped every row."
        ),
        ("Can't pickle", "cannot pickle", "Can't get local object"): (
            "Define that object at the top of a module, not as a lambda or in a function, and open files or "
            "connections in the worker. Keep it out of save_hyperparameters with ignore=. For a loader, num_workers=0 "
            "needs no pickling."
        ),
    },
}
