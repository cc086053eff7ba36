"""Time omni_jax on one GPU, in bfloat16, beside mamba_ssm, torch and transformers. PEER_PYTHON names their Python."""

from benchmarks.accelerator.command import main

if __name__ == "__main__":
    main("gpu", __doc__)
