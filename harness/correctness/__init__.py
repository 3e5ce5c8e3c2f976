"""The output check: its prompts, responses, references and comparison."""
