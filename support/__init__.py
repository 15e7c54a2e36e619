"""What no paper describes, a file to a job. Nothing here imports a method file."""
