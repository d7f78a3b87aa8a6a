"""Remedies for errors in a step: precision, autograd, DDP and FSDP."""

_UNUSED = (
    "Some parameters got no gradient. Freeze those that the loss never uses, or set find_unused_parameters=True "
    "(strategy='ddp_find_unused_parameters_true'). With gradient checkpointing, pass use_reentrant=False. "
    "TORCH_DISTRIBUTED_DEBUG=DETAIL names them."
)

REMEDIES = {
    "collective_mismatch": {
        ("Expected to have finished reduction",): _UNUSED,
        ("DDP expects same model",): (
            "Build and freeze the same model on every rank. If a rank seems to have 0 parameters, the ranks could not "
            "talk at all: set NCCL_P2P_DISABLE=1, or NCCL_SOCKET_IFNAME between nodes; or one came too late, so raise "
            "the timeout."
        ),
    },
    "inplace_modification": {
        ("LongTensor [",): (
            "The tensor holds integers, so it is an input or a buffer such as position_ids. torch's context_parallel "
            "slices its inputs in place, which breaks activation checkpointing; "
            "FSDP2SafeStrategy(context_parallel_size=...) does not. Under DDP with two forward passes, set "
            "broadcast_buffers=False. Otherwise clone the tensor before it is changed."
        ),
        ("leaf Variable that requires grad",): (
            "Clone the tensor first, or change a weight under torch.no_grad(). If it is the embeddings' output, "
            "enable_input_require_grads() made it a leaf: checkpoint with use_reentrant=False, which needs no hook."
        ),
    },
    "exception": {
        ("Attempting to unscale FP16 gradients",): (
            "Keep the trainable weights in fp32: load the model with torch_dtype=torch.float32, or cast just the LoRA "
            "weights with .float(). Mixed precision makes its own fp16 copies. Or train in bf16, which needs no scaler."
        ),
        ("_amp_foreach_non_finite_check_and_unscale_cuda",): (
            "The weights are bf16, but the precision is fp16. Train with precision='bf16-mixed' (bf16=True, "
            "fp16=False), which needs no GradScaler, or keep the trainable weights in fp32."
        ),
        ("No inf checks were recorded",): (
            "No parameter of the optimizer got a gradient. Build it from the trainable parameters after wrapping the "
            "model, and check requires_grad: a loaded adapter is frozen unless is_trainable=True."
        ),
        ("does not allow for gradient clipping",): (
            "Lightning cannot clip for a fused optimizer in mixed precision. Pass fused=False, or use "
            "strategy='fsdp2_safe', which can."
        ),
        ("gradient_clip_algorithm * not supported for FSDPPrecision",): (
            "Use gradient_clip_algorithm='value', call the FSDP root's clip_grad_norm_ in configure_gradient_clipping, "
            "or use strategy='fsdp2_safe', which clips by norm."
        ),
        ("does not require grad and does not have a grad_fn",): (
            "The loss depends on nothing trainable. With LoRA and gradient checkpointing, call "
            "model.enable_input_require_grads(), or pass use_reentrant=False. Otherwise look for frozen weights, "
            "no_grad(), or a loss that was detached."
        ),
        ("Expected to mark a variable ready only once", "has been marked as ready twice"): (
            "Checkpoint with use_reentrant=False (gradient_checkpointing_kwargs={'use_reentrant': False}), and set "
            "find_unused_parameters=False (ddp_find_unused_parameters). Failing that, give DDP static_graph=True."
        ),
        ("parameters that were not used in producing the loss",): _UNUSED,
        ("backward through the graph a second time",): (
            "A tensor from an earlier step or backward pass is part of this loss: detach() whatever you keep. Pass "
            "retain_graph=True only if two backward passes through one forward are meant."
        ),
        ("Inference tensors cannot be saved for backward", "update to inference tensor"): (
            "A tensor that validation made is used in training. Pass Trainer(inference_mode=False), or clone it."
        ),
        ("empty parameter list",): (
            "Nothing is trainable, or the optimizer was built too early. Check requires_grad, and build it in "
            "configure_optimizers; under Lightning's FSDP, from self.trainer.model.parameters()."
        ),
        ("did not return a loss",): "The batch has no labels. Add them, as DataCollatorForLanguageModeling does.",
        ("Expected input batch_size * to match target batch_size",): (
            "Give a causal model labels of the same shape as input_ids, padded with -100; it shifts them itself. For "
            "one label to a row, load a model for sequence classification."
        ),
        ("flatten tensors with uniform dtype", "FlatParameter requires uniform dtype", "uniform original parameter"): (
            "FSDP needs one dtype in each unit. Cast the whole model after adding adapters, which PEFT makes in fp32: "
            "model.to(torch.bfloat16). For QLoRA, set bnb_4bit_quant_storage to that dtype too."
        ),
        ("uniform requires_grad",): (
            "Pass use_orig_params=True, or wrap the trainable layers apart, as PEFT's fsdp_auto_wrap_policy does."
        ),
        ("Cannot flatten integer dtype",): (
            "FSDP shards only floats. Load in 4 bits with bnb_4bit_quant_storage=torch.bfloat16 and the same "
            "torch_dtype, or do not quantize."
        ),
        ("Could not find the transformer layer class",): (
            "Set fsdp_transformer_layer_cls_to_wrap to this model's own block class, as print(model) shows it, or "
            "leave it out so that _no_split_modules decides."
        ),
        (
            "weight must be 2-D",
            "weight should have at least three dimensions",
            "out of bounds for storage of size 0",
            "its data is not allocated yet",
        ): (
            "A weight was used while FSDP or ZeRO-3 had it sharded, as by generate() or a direct call of a submodule. "
            "Go through the wrapped model's forward, or gather first: FSDP.summon_full_params, or "
            "deepspeed.zero.GatheredParameters. Wrap tied embeddings in one unit with the head."
        ),
        ("mixed torch.Tensor and DTensor",): (
            "A sharded weight met a plain tensor. Apply fully_shard to the root as well as the blocks, after adding "
            "adapters and before building the optimizer, and use weights only inside the model's forward. Load plain "
            "tensors with set_model_state_dict. For a list of both kinds, pass foreach=False."
        ),
        ("No backend type associated with device type cpu", "Tensors must be CUDA and dense"): (
            "NCCL was handed a CPU tensor. Move the metric or the logged value to self.device. With CPU offload, "
            "initialize the process group with the backend 'cuda:nccl,cpu:gloo'."
        ),
        ("Tensors of the same index must be on the same device",): (
            "The optimizer's state has another dtype or device than its weights. Build and load it after the model was "
            "cast and moved. Under FSDP, keep the weights in fp32 with mixed precision; foreach=False also gets by."
        ),
        ("loaded with device_map", "Zero-3 is not compatible with", "loaded in 8-bit * on a different device"): (
            "Load the model without device_map='auto', which is for one process. Give a quantized model "
            "device_map={'': LOCAL_RANK}."
        ),
        ("Expected all tensors to be on the same device", "must have its parameters and buffers on device"): (
            "Drop device_map='auto' in a job of several ranks. Make new tensors with device=self.device, and keep "
            "others in register_buffer or nn.ModuleList, so that they move with the model. After a resume, load the "
            "optimizer's state once the model is on its device."
        ),
        (
            "fine-tuning on purely quantized models",
        ): "Quantized weights cannot be trained. Add LoRA with get_peft_model.",
        ("Target modules * not found", "Please specify target_modules"): (
            "Set LoRA's target_modules to names that print(model) shows, or to 'all-linear'."
        ),
        ("have the same dtype", "expected scalar type * but found", "Input type * should be the same"): (
            "Weights and inputs differ in dtype or device. Run the call under autocast (precision='bf16-mixed'), or "
            "bring the input, and any layer that you added, to the model's with .to(model.device, model.dtype)."
        ),
        ("not implemented for Half",): "That operation has no fp16 kernel here. Run it on the GPU, or in fp32 or bf16.",
        ("div_scale should remain default",): (
            "This optimizer cannot undo the loss scale on offloaded weights. Use HybridAdam, or bf16, which needs no "
            "scale."
        ),
        ("no_sync context manager is incompatible",): (
            "Upgrade transformers and accelerate, which used to call no_sync under ZeRO, or pin deepspeed==0.15.4."
        ),
        ("could not find the monitored key", "conditioned on metric * which is not available"): (
            "Log that key with self.log, under exactly that name, and let validation run before it is looked for."
        ),
    },
}
