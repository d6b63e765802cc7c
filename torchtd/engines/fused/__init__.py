"""The fused engine: the step's tensor operators as one learner's scalar program, compiled with the time loop inside.

recorder, escapes, tape                          run the step once, and note what it does
tracer, shadow, stores                           follow that, element by element, to a `program`
lowering, operators, indexing, decompositions    say what each tensor operator does to the elements
phases                                           cut it where environments that share weights must wait
loops, body, lanes, instructions, builder        write it as LLVM IR on vectors of lanes
elementary, formulas                             write sin, exp, log and their kin in plain arithmetic
kernel, engine, recent                           compile it, check it, and keep it
cpu/, cuda/                                      give it to every core, or to a GPU's threads
"""
