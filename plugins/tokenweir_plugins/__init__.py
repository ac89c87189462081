"""The built-in plugins. They use nothing but what `tokenweir` exports."""
