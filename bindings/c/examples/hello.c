/* Sends a datagram to a service, which is its own second socket.
 *
 *   cc hello.c $(pkg-config --cflags --libs rds) -o hello && ./hello
 */
#include <rds.h>
#include <stdio.h>

static int fail(void) {
    fprintf(stderr, "error: %s\n", rds_last_error());
    return 1;
}

int main(void) {
    rds_socket *server = rds_bind(0), *client = rds_bind(0);
    if (!server || !client || rds_register_service(server, "greeter") < 0) return fail();

    if (rds_sendto_name(client, "hello", 5, "service/greeter") < 0) return fail();
    if (rds_flush(client, 5000, NULL, NULL) < 0) return fail();

    char buf[64], text[RDS_ADDR_TEXT_SIZE];
    rds_addr from;
    ssize_t len = rds_recvfrom(server, buf, sizeof buf, &from);
    if (len < 0) return fail();
    printf("%.*s from %s\n", (int)len, buf, rds_addr_text(&from, text, sizeof text));

    rds_close(client);
    rds_close(server);
    return 0;
}
