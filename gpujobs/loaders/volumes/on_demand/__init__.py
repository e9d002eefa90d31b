"""Lazy arrays that aren't simply a file. A run has its workers compute each chunk when it is first read.

caller                                         each worker
libraries --> source --> run --> recipe file --> cache --> recipe: one chunk
                          +<---- record <--------+
"""
