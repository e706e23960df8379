"""Run code once, in rank 0, with the rows of its models' calls divided among the ranks.

It has `nn.DataParallel`'s contract, with processes. A call is divided only where a check has shown that this gives the
whole batch's result; any other runs whole.
"""
