"""`opgen bench`: times ops beside the installed peers and a plain copy."""
