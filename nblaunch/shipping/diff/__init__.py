"""Remember each object that was shipped, shallowly, and later say which ones changed and how.

Every shipped object has a number that both sides know. So an object only has to compare its own
fields: what they hold is either numbered, and compared in its own right, or new.
"""
