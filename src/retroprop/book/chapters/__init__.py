"""One file a chapter. Each function takes a `Lesson`, and fills in its result."""
