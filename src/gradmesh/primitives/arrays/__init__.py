"""Operations on the elements and axes of arrays."""
