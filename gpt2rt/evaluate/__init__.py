"""Zero-shot and few-shot evaluation of a checkpoint on a task, through the engine."""
