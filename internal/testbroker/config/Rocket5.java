import java.io.File;
import java.io.IOException;
import java.lang.reflect.Field;
import java.net.InetSocketAddress;
import java.net.Socket;
import java.util.concurrent.locks.LockSupport;
import org.apache.rocketmq.broker.BrokerController;
import org.apache.rocketmq.broker.BrokerStartup;
import org.apache.rocketmq.common.sysflag.MessageSysFlag;
import org.apache.rocketmq.namesrv.NamesrvStartup;
import org.apache.rocketmq.store.ha.DefaultHAService;

/** Starts a RocketMQ 5 server: Rocket5 namesrv|broker -c FILE. */
public class Rocket5 {
    public static void main(String[] args) {
        Runtime.getRuntime().addShutdownHook(new Thread(Rocket5::wakeIdlers));
        String[] options = {args[1], args[2]};
        if (args[0].equals("broker")) {
            try {
                startBroker(BrokerStartup.createBrokerController(options));
            } catch (Exception e) {
                e.printStackTrace();
                Runtime.getRuntime().halt(1);
            }
        } else {
            NamesrvStartup.main(options);
        }
    }

    // A broker that starts quickly registers before it has found its name servers,
    // and would then be missing from every route for ten seconds.
    private static void startBroker(BrokerController broker) throws Exception {
        allowStalls(broker);
        broker.start();
        for (String address : broker.getBrokerConfig().getNamesrvAddr().split(";")) {
            while (!broker.getBrokerOuterAPI().getRemotingClient().getAvailableNameSrvList().contains(address) && listens(address)) {
                Thread.sleep(50);
            }
        }
        broker.registerBrokerAll(true, false, true);
        System.out.println("The broker boot success.");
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

    private static boolean listens(String address) {
        String[] hostAndPort = address.split(":");
        try (Socket socket = new Socket(hostAndPort[0], Integer.parseInt(hostAndPort[1]))) {
            return true;
        } catch (IOException e) {
            return false;
        }
    }

    // A clean stop spends most of its time waiting for threads to finish a sleep.
    // These ones store nothing that a client of the PULL protocol has written.
    private static void wakeIdlers() {
        Thread waker = new Thread(() -> {
            while (true) {
                for (Thread t : Thread.getAllStackTraces().keySet()) {
                    if (t.getName().matches("NettyEventExecutor|PopBufferMergeService|PopReviveService_.*")) {
                        t.interrupt();
                    }
                }
                LockSupport.parkNanos(50_000_000);
            }
        });
        waker.setDaemon(true);
        waker.start();
    }

    /** Keeps replication on loopback, and off unless it is asked for. It would listen on every interface. */
    public static class LocalReplication extends DefaultHAService {
        private final boolean wanted = Boolean.getBoolean("testbroker.replicated");

        @Override
        public void start() throws Exception {
            if (wanted) {
                Field address = AcceptSocketService.class.getDeclaredField("socketAddressListen");
                address.setAccessible(true);
                int port = defaultMessageStore.getMessageStoreConfig().getHaListenPort();
                address.set(acceptSocketService, new InetSocketAddress("127.0.0.1", port));
                super.start();
            }
        }

        @Override
        public void shutdown() {
            if (wanted) {
                super.shutdown();
            }
        }
    }
}
