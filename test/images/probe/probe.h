// /probe asks the kernel about devices from inside a container, and holds them in ways that are hard to find.
// Each mode takes its arguments as a NULL-terminated list. One that returns has succeeded.
#pragma once

// access.c
void probe_paths(char **paths);
void scan(char **args);
void watch(char **args);
void make_node(char **args);

// hold.c
int open_handle(const char *path);
_Noreturn void keep_holding(void);
void hold(char **args);
void cling(char **args);
void hold_in_thread(char **args);
void hop(char **args);
void hold_named(char **args);
void hold_mapping(char **args);

// pass.c
void send_handle(char **args);
void receive_handle(char **args);

// background.c
void start_background(void);
void announce_ready(void);
void release_inherited(void);
