"""All compiled code. It works on arrays and addresses, and knows no tensor or buffer."""
