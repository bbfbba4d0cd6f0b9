"""What a run shows: TensorBoard, figures, tables and progress."""
