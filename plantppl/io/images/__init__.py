"""Images, image manifests and masks."""
