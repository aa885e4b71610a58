"""The options, and the stages that turn a captured step into rank programs."""
