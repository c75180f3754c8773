name: vanilla
