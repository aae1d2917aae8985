"""The executor that runs bytecode as machine code: a whole model is one native call."""
