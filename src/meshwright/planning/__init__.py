"""Options in, a plan out: the compiler's stages in order, and the plan as users see and store it."""
