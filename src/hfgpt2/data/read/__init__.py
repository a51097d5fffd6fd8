"""Any file to rows and documents."""
