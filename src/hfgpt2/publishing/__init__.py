"""Export, model card and Hub."""
