"""`opgen export`: ops as a C library, with sizes that are known only at run time."""
