"""From a schedule to loop IR, LLVM IR and object code."""
