"""Operations on stored feature sets."""
