import io.netty.bootstrap.ServerBootstrap;
import java.io.File;
import java.lang.reflect.Field;
import java.net.InetSocketAddress;
import java.net.SocketAddress;
import java.util.concurrent.locks.LockSupport;
import org.apache.rocketmq.broker.BrokerController;
import org.apache.rocketmq.broker.BrokerStartup;
import org.apache.rocketmq.common.sysflag.MessageSysFlag;
import org.apache.rocketmq.namesrv.NamesrvController;
import org.apache.rocketmq.namesrv.NamesrvStartup;

/**
 * Starts a RocketMQ 4 server: Rocket4 namesrv|broker -c FILE. That version has no
 * bindAddress, so its listeners are moved to loopback before they open. A fault
 * proxy could not otherwise share the broker's port.
 */
public class Rocket4 {
    public static void main(String[] args) {
        try {
            start(args[0], new String[] {args[1], args[2]});
        } catch (Exception e) {
            e.printStackTrace();
            Runtime.getRuntime().halt(1);
        }
    }

    private static void start(String role, String[] options) throws Exception {
        if (role.equals("broker")) {
            BrokerController broker = BrokerStartup.createBrokerController(options);
            confine(get(broker, "remotingServer"));
            confine(get(broker, "fastRemotingServer"));
            Object replication = get(get(broker.getMessageStore(), "haService"), "acceptSocketService");
            field(replication, "socketAddressListen").set(replication, loopback(get(replication, "socketAddressListen")));
            allowStalls(broker);
            BrokerStartup.start(broker);
        } else {
            NamesrvController nameServer = NamesrvStartup.createNamesrvController(options);
            nameServer.initialize();
            confine(nameServer.getRemotingServer());
            nameServer.start();
            System.out.println("The Name Server boot success.");
        }
    }

    // The store has one thread that enters confirmed messages in their queues and in the
    // index. It stops at a transaction's commit for as long as a file exists.
    private static void allowStalls(BrokerController broker) {
        String path = System.getProperty("testbroker.stall");
        if (path == null) {
            return;
        }
        broker.getMessageStore().getDispatcherList().addFirst(request -> {
            boolean commit = MessageSysFlag.getTransactionValue(request.getSysFlag()) == MessageSysFlag.TRANSACTION_COMMIT_TYPE;
            while (commit && new File(path).exists()) {
                LockSupport.parkNanos(10_000_000);
            }
        });
    }

    private static void confine(Object server) throws Exception {
        field(server, "serverBootstrap").set(server, new ServerBootstrap() {
            @Override
            public ServerBootstrap localAddress(SocketAddress address) {
                return super.localAddress(loopback(address));
            }
        });
    }

    private static SocketAddress loopback(Object address) {
        return new InetSocketAddress("127.0.0.1", ((InetSocketAddress) address).getPort());
    }

    private static Object get(Object owner, String name) throws Exception {
        return field(owner, name).get(owner);
    }

    private static Field field(Object owner, String name) throws Exception {
        Field field = owner.getClass().getDeclaredField(name);
        field.setAccessible(true);
        return field;
    }
}
