"""Remedies for packages that are missing, or do not fit each other."""

REMEDIES = {
    "exception": {
        ("flash_attn * undefined symbol",): (
            "flash-attn was built for another torch. Reinstall it: `pip uninstall flash-attn`, then `pip install "
            "flash-attn --no-build-isolation --no-cache-dir`, or take the wheel for this torch, CUDA and C++ ABI."
        ),
        (
            "libtorch_cuda.so undefined symbol",
            "undefined symbol * libnvJitLink",
            "libcudnn * undefined symbol",
            "cuDNN version incompatibility",
        ): (
            "Another CUDA's libraries are loaded ahead of torch's own. Unset LD_LIBRARY_PATH, and if that is not "
            "enough, reinstall torch with its nvidia-* packages in a clean environment."
        ),
        ("undefined symbol", "operator torchvision::nms does not exist"): (
            "That package was built for another torch. Reinstall it in the version that matches, or rebuild it with "
            "`pip install --force-reinstall --no-deps --no-build-isolation --no-cache-dir`."
        ),
        ("GLIBCXX_#", "CXXABI_#"): (
            "The libstdc++ that was loaded is too old. Install a newer one (conda's libstdcxx-ng), and put its folder "
            "first in LD_LIBRARY_PATH."
        ),
        ("GLIBC_#",): (
            "The wheel needs a newer glibc than this system's. Take an older release of it, build it from source here, "
            "or run in a newer container."
        ),
        ("cannot open shared object file",): (
            "If it is a CUDA library, the package was built for another CUDA than torch.version.cuda: install the "
            "matching build, or add the library's folder to LD_LIBRARY_PATH. If it lies in torch_extensions, its build "
            "failed earlier: delete that cache, and read the compiler's message."
        ),
        ("does not match the version torch was compiled with", "mismatches the version that was used to compile"): (
            "Point CUDA_HOME at a toolkit of the version in torch.version.cuda, or install the torch that matches "
            "`nvcc --version`. For a small difference, DeepSpeed takes DS_SKIP_CUDA_CHECK=1."
        ),
        ("CUDA_HOME does not exist", "CUDA_HOME environment variable is not set", "No such file * bin/nvcc"): (
            "Install the CUDA toolkit, or load its module, and set CUDA_HOME to the folder that holds bin/nvcc."
        ),
        ("Error building extension", "Ninja is required", "no attribute ds_opt_adam"): (
            "An extension could not be compiled. Install ninja, point CUDA_HOME at the toolkit of torch.version.cuda, "
            "use a gcc that it supports, and delete ~/.cache/torch_extensions. The compiler's message stands above."
        ),
        ("Failed to find C compiler", "Python.h No such file", "libcuda.so cannot found", "cannot find -lcuda"): (
            "Triton compiles at run time. Install gcc and Python's headers (build-essential, python3-dev), and set "
            "TRITON_LIBCUDA_PATH to the folder of libcuda.so if that is what it misses."
        ),
        ("CUDA Setup failed despite GPU being available", "requires the latest version of bitsandbytes"): (
            "Upgrade it, `pip install -U bitsandbytes`. `python -m bitsandbytes` then says which CUDA library it still "
            "misses; add that one's folder to LD_LIBRARY_PATH."
        ),
        ("flash_attn seems to be not installed", "No module named flash_attn"): (
            "Run `pip install flash-attn --no-build-isolation`, or load the model with attn_implementation='sdpa'."
        ),
        ("Torch not compiled with CUDA", "doesn't have NCCL built in"): (
            "This torch has no CUDA or no NCCL. Install a CUDA build of it; on Windows and macOS, use the gloo backend."
        ),
        ("numpy.dtype size changed", "_ARRAY_API not found", "Numpy is not available"): (
            "A package was built for NumPy 1. Upgrade that package, or run `pip install 'numpy<2'`."
        ),
        ("must be a LightningModule", "Expected a parent"): (
            "The program mixes the lightning and pytorch_lightning namespaces. Import everything from one of them."
        ),
        (
            "does not recognize this architecture",
            "rope_scaling must be a dictionary with",
            "did not match any variant of untagged enum",
            "Tokenizer class * does not exist",
        ): "The model is newer than the libraries. Upgrade them: `pip install -U transformers tokenizers`.",
        (
            "unexpected keyword argument evaluation_strategy",
        ): "transformers has renamed that argument to eval_strategy.",
        ("unexpected keyword argument tokenizer",): "The trainer's argument is now called processing_class.",
        ("unexpected keyword argument num_items_in_batch",): (
            "transformers now passes that to the loss. Add num_items_in_batch=None to your compute_loss."
        ),
        ("cannot import name * site-packages",): (
            "Two packages' versions do not fit each other. Upgrade the one that makes this import, or pin the one that "
            "it imports from to the version in the project's requirements."
        ),
    },
}
