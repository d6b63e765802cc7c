from torchtd.engines.fused.cpu.engine import CpuEngine

__all__ = ["CpuEngine"]
