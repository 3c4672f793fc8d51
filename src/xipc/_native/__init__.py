"""What Python cannot do: atomics, futexes, the rescue thread, DLPack and strided copies."""
