"""From listed images to shards: the catalogue, the validation split and the shard writer."""
