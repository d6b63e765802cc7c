from torchtd.engines.fused.cuda.engine import CudaEngine

__all__ = ["CudaEngine"]
