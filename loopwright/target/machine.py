"""The model of a CPU core from which the rules and the features estimate cycles."""

from typing import NamedTuple


class MachineModel(NamedTuple):
    """The defaults fit recent x86-64 and AArch64 cores; a row of the CPU table can change any."""

    issue_width: int = 2  # vector multiply-adds a cycle
    load_ports: int = 2  # vector loads from L1 a cycle
    latency: float = 4.0  # cycles before the next multiply-add can use a result
    gather_cycles: float = 0.7  # for each element that is moved on its own
    horizontal_cycles: float = 5.0  # to reduce a vector to one value
    l2_load_cycles: float = 1.5  # to load a vector that is not in L1
    stream_cycles: float = 0.0  # what such a load adds even where arithmetic should hide it
    l2_bandwidth: int = 32  # in bytes a cycle, as are the next two
    l3_bandwidth: int = 16
    memory_bandwidth: int = 12

    def arithmetic_cycles(self, instructions: float) -> float:
        return instructions / self.issue_width

    def load_cycles(self, stride: int = 1, lanes: int = 1) -> float:
        """For one vector whose elements lie `stride` apart. A stride of 2 is done by shuffles."""
        if stride > 2:
            return self.gather_cycles * lanes
        return (3 if stride == 2 else 1) / self.load_ports

    def traffic_cycles(self, l2: float = 0, l3: float = 0, memory: float = 0) -> float:
        """To fetch these numbers of bytes from each level."""
        return l2 / self.l2_bandwidth + l3 / self.l3_bandwidth + memory / self.memory_bandwidth
