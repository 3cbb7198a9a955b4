// An archive member that nothing needs. Loading it would be an error.
int missing(void);
int spare(void) { return missing(); }
