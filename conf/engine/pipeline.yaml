name: pipeline
