"""The check that training on several ranks gives the gradients of a single process."""
