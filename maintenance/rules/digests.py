from hashlib import blake2b


def digest(*parts: object) -> str:
    """32 characters that stand for the parts. Stored ids depend on it, so it can never change."""
    return blake2b(ascii(parts).encode(), digest_size=16).hexdigest()
