"""`--task dpo`: prefer each row's chosen answer to its rejected one."""
