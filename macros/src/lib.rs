//! The derives of typetorch.
