"""Operations on grids and rows of features, in any number of dimensions."""
