"""The graph IR: its nodes and types, and how to walk and print them."""

from loopwright.graph.ir.module import Module as Module
from loopwright.graph.ir.nodes import Apply as Apply
from loopwright.graph.ir.nodes import Assign as Assign
from loopwright.graph.ir.nodes import Block as Block
from loopwright.graph.ir.nodes import Call as Call
from loopwright.graph.ir.nodes import Check as Check
from loopwright.graph.ir.nodes import Constant as Constant
from loopwright.graph.ir.nodes import Construct as Construct
from loopwright.graph.ir.nodes import Define as Define
from loopwright.graph.ir.nodes import DeviceCopy as DeviceCopy
from loopwright.graph.ir.nodes import Fetch as Fetch
from loopwright.graph.ir.nodes import Field as Field
from loopwright.graph.ir.nodes import Function as Function
from loopwright.graph.ir.nodes import If as If
from loopwright.graph.ir.nodes import Kernel as Kernel
from loopwright.graph.ir.nodes import KernelCall as KernelCall
from loopwright.graph.ir.nodes import Match as Match
from loopwright.graph.ir.nodes import Measure as Measure
from loopwright.graph.ir.nodes import Node as Node
from loopwright.graph.ir.nodes import OnDevice as OnDevice
from loopwright.graph.ir.nodes import Parameter as Parameter
from loopwright.graph.ir.nodes import Read as Read
from loopwright.graph.ir.nodes import RoutineCall as RoutineCall
from loopwright.graph.ir.nodes import State as State
from loopwright.graph.ir.nodes import Tuple as Tuple
from loopwright.graph.ir.nodes import View as View
