"""opgen"""
