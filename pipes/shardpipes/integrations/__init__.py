"""Support for trainers, with one file for each.

Each file defines a `TrainerHooks` subclass, and does not import its trainer. The exception is the
package `transformers`, which subclasses that library's `Trainer`, and which only users import.
"""
