"""Other libraries' arrays. Each module is imported only when one of its arrays arrives."""
