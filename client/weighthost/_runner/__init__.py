"""Running an AOTInductor package on weights that it does not own."""
