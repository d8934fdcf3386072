"""Images whose labels are in a table. fedltf_core/tables reads the cells."""
