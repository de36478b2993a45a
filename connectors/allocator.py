"""For connectors that move large buffers all day."""

_LARGE_BLOCK_BYTES = 31 * 2**20


def reuse_freed_buffers() -> None:
    """Once glibc has freed a block this large, it keeps the memory of smaller ones for the next.

    Otherwise each buffer costs a page fault for every 4 KiB.
    """
    bytes(_LARGE_BLOCK_BYTES)
