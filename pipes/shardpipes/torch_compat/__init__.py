"""Everything that depends on torch's private names, and the hooks that trainers implement."""
