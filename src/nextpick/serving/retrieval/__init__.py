"""From query embeddings to the best items: nearest-neighbour indexes, brute-force search and exact scoring."""
