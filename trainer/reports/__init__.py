"""Tables, pages and pictures made from run folders. Nothing here imports torch."""
