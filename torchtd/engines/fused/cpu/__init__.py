from torchtd.engines.fused.cpu.forms import cpu_engine

__all__ = ["cpu_engine"]
