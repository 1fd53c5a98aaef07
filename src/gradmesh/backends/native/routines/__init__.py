"""Operations that are whole routines. Importing a module registers its rules."""
